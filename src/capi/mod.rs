//! The C interface. scripts/header.sh turns this folder into csrc/include/qfuse.h, so its names and the comments
//! on its public items are C's.
//!
//! Every function here has one safety condition: the caller keeps the contract at the top of that header. It is
//! the reason for each `unsafe` operation that gives no other.
#![allow(non_camel_case_types, unsafe_code, unsafe_op_in_unsafe_fn)]

mod boundary;
mod device;
mod graph;
mod kv_cache;
mod operation;
mod program;
mod reader;
mod session;
mod status;
mod tensor;
