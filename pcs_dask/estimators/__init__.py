"""scikit-learn estimators over the same methods that the commands use."""
