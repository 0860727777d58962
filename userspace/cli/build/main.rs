//! What the command carries besides its code.

mod commit;
mod libraries;

fn main() {
    println!("cargo::rerun-if-changed=build");
    commit::record();
    libraries::embed_if_needed();
}
