from curlora.cli import main

main()
