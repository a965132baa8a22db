"""Each fit and transform, written once over `Rows`, for the commands and the estimators."""
