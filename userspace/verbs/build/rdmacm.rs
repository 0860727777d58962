//! The exports of `librdmacm.so.1`.

mod table;

fn main() {
    let mut library = table::Library::default();
    for export in table::exports() {
        if let Some(inner) = export.inner_name() {
            library.function(export.name, export.version, &inner, "");
        }
    }
    library.write("librdmacm.so.1");
}
