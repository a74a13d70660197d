"""Plain torch: the oracle for the other back ends, and the fallback on any device."""
