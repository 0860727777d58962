//! Unified Bus devices on a fake clock, joined by a network that carries real frames.

mod channels;
mod checker;
mod errors;
mod host;
mod hostile;
mod network;
mod operations;
mod programs;
mod rules;
mod runs;
mod shortcuts;
mod state;
mod wire;
