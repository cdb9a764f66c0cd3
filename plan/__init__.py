"""Internal: what is to be computed, and the launches that compute it. Needs no torch."""
