"""`watch` and `protect`: callbacks for a user's own Transformers or TRL trainer."""
