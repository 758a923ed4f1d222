"""`curlora amend`: rename, merge or retire a trained classifier's classes, and take rows out."""
