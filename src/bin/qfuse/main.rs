//! The `qfuse` command.

fn main() {}
