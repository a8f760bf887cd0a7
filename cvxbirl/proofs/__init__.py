"""Exact certificates of a policy's regret: `certify` makes them, and `verify` checks them."""
