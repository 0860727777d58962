//! `librdmacm.so.1`. A process must have one engine, so the code is all in our `libibverbs.so.1`,
//! which must be loaded too. This library only gives it upstream's names and versions.

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
