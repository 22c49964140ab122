"""`fastgrpo doctor`: finds out in a subprocess whether training works here, and what to install if not."""
