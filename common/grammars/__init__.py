"""From a request's guide to a grammar that llguidance can follow."""
