//! The exports of `libibverbs.so.1`: its own, and those that `librdmacm.so.1` jumps to.

mod table;

fn main() {
    let mut library = table::Library::default();
    for export in table::exports() {
        let table::Export { version, kind, name } = export;
        let code = match kind {
            "byte" => {
                library.symbol((name, version), (".data", "object"), ".byte 0", "");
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
        let (name, version) = export
            .inner_name()
            .map_or((name.to_owned(), version), |inner| (inner, "ANYRDMA_PRIVATE"));
        library.function(&name, version, "{}", &format!("sym {code}"));
    }
    library.write("libibverbs.so.1");
}
