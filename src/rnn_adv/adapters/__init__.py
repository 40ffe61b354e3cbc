"""Third-party models behind the model protocols."""
