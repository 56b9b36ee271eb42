//! Plans, and the command that people reach them through.

mod arrays;
mod commands;
mod encoders;
mod errors;
mod files;
mod plans;
mod released;
mod shortcuts;
mod stems;
mod support;
mod tuning;
