//! The structs and constants of the C headers. A test has the C compiler check each of them.

#![allow(non_camel_case_types)]

/// Declares structs under their C names. One that has none in C is given its type after `=`, and a
/// field its C name after `as`. Fields that start with `_` stand for several that we do not use.
macro_rules! c_structs {
    ($(struct $name:ident $(= $c_type:literal)? { $($field:ident $(as $c_field:literal)?: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(crate) struct $name { $(pub(crate) $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: it holds only numbers and raw pointers.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C expressions, with the values that we take them to have.
        #[cfg(test)]
        pub(super) fn layouts() -> Vec<(String, i64)> {
            let mut facts = Vec::new();
            $(
                let c_type = [$($c_type,)? concat!("struct ", stringify!($name))][0];
                facts.push((format!("sizeof({c_type})"), size_of::<$name>() as i64));
                $(if !stringify!($field).starts_with('_') {
                    let field = [$($c_field,)? stringify!($field)][0];
                    facts.push((format!("offsetof({c_type}, {field})"), std::mem::offset_of!($name, $field) as i64));
                    facts.push((format!("sizeof((({c_type} *)0)->{field})"), size_of::<$type>() as i64));
                })*
            )*
            facts
        }
    };
}

macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) fn values() -> Vec<(String, i64)> {
            vec![$($((stringify!($name).to_owned(), $name as i64),)*)*]
        }
    };
}

mod cm;
mod constants;
mod verbs;

pub(crate) use cm::*;
pub(crate) use constants::*;
pub(crate) use verbs::*;

/// A place for a function, or null.
pub(crate) type Slot = *const ();

/// `union ibv_gid`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C, align(8))]
pub(crate) struct Gid(pub(crate) [u8; 16]);

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn every_layout_and_constant_is_that_of_the_installed_headers() {
        let facts =
            [super::verbs::layouts(), super::cm::layouts(), super::constants::values()].concat();
        assert!(facts.len() > 900, "only {} facts", facts.len());
        let checks = facts
            .iter()
            .map(|(fact, value)| format!("_Static_assert({fact} == {value}, \"{fact}\");\n"));
        let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        std::fs::write(
            &source,
            format!("#include <rdma/rdma_cma.h>\n{}", checks.collect::<String>()),
        )
        .unwrap();
        let output = Command::new("cc").arg("-fsyntax-only").arg(source.path()).output().unwrap();
        let complaints = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{complaints}\n`make test` installs the headers");
    }
}
