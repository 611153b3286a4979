"""The only code that runs the user's code or looks inside their objects. It makes the records that rules judge."""
