"""From a posterior to its mode and its errors."""
