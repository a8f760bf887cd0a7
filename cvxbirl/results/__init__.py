"""What a fit, draws and a mixture can tell: forecasts, scores, intervals, tables and files."""
