"""Linear solves, hard and soft planning, occupancies and sampling."""
