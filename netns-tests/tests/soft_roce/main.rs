//! anyrdma against Linux Soft-RoCE, which runs in an emulated guest behind a switch.

mod guest;
mod kernels;
mod one_sided;
mod pingpong;
mod with_guest;
