//! The graph and the fuser, on the reference: structure and values.

mod attention;
mod builder;
mod chains;
mod concats;
mod dynamic;
mod encoders;
mod extending;
mod gates;
mod growth;
mod intel;
mod movement;
mod net;
mod networks;
mod options;
mod precision;
mod products;
mod random;
mod spellings;
mod transformers;
mod traps;
mod vision;
