"""`fastgrpo doctor`: finds out whether training works here, and what to install if it does not."""
