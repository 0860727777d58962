//! The exports of `libibverbs.so.1`: its own, and those that `librdmacm.so.1` jumps to.

mod table;

use std::ops::RangeInclusive;

/// Upstream's name for it ends with the number of the release that last changed it.
const PRIVATE: &str = "IBVERBS_PRIVATE";
/// From Ubuntu 22.04's to well past today's, since a vendor library only has to load.
const PRIVATE_NUMBERS: RangeInclusive<u32> = 34..=99;

fn main() {
    let mut library = table::Library::default();
    for export in table::exports() {
        let table::Export { version, kind, name } = export;
        let code = match kind {
            "byte" => {
                library.source += &format!(
                    "#[unsafe(export_name = {name:?})] static mut {}: u8 = 0;\n",
                    name.to_uppercase()
                );
                continue;
            }
            "code" => format!("entry::{name}"),
            _ => {
                library.source += &format!(
                    "extern \"C\" fn {name}() -> isize {{ unsupported::{kind}({name:?}) }}\n"
                );
                name.to_owned()
            }
        };
        if version == PRIVATE {
            library.source += &for_any_version(name, &code);
            continue;
        }
        let (name, version) = export
            .inner_name()
            .map_or((name.to_owned(), version), |inner| (inner, "ANYRDMA_PRIVATE"));
        library.function(&name, version, "{}", &format!("sym {code}"));
    }
    for number in PRIVATE_NUMBERS {
        library.define(&format!("{PRIVATE}_{number}"));
        library.source += &format!(
            "#[unsafe(no_mangle)] extern \"C\" fn verbs_register_driver_{number}() {{}}\n"
        );
    }
    library.write("libibverbs.so.1");
}

/// The loader takes a symbol without a version for any version that its library defines.
fn for_any_version(name: &str, code: &str) -> String {
    format!(
        "#[unsafe(naked)] #[unsafe(export_name = {name:?})] extern \"C\" fn export_{}() {{ std::arch::naked_asm!({:?}, sym {code}) }}\n",
        name.trim_start_matches('_'),
        table::jump("{}")
    )
}
