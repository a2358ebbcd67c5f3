//! A short seeded pass of each fuzz target.
