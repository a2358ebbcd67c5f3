//! State that was lost or damaged, and clocks that are wrong.
