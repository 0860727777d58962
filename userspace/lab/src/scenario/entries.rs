//! A scenario file as a list of keys and values, each of which knows where it was written.

use std::borrow::Cow;

use toml::de::{DeTable, DeValue};

use super::Mistake;

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// With its section, as in `fabric.rate`.
    pub(crate) key: String,
    /// The items of a list are joined by semicolons.
    pub(crate) value: String,
    /// The file and line, or the flag.
    pub(crate) origin: String,
}

impl Entry {
    pub(crate) fn new(key: &str, value: &str, origin: &str) -> Self {
        let (key, value) = (key.trim().replace('-', "_"), value.to_owned());
        Self { key, value, origin: origin.to_owned() }
    }

    pub(crate) fn from_flag(flag: &str, pair: &str) -> Result<Self, Mistake> {
        let origin = format!("{flag} {pair}");
        let (key, value) = pair.split_once('=').ok_or_else(|| {
            Mistake::at(&origin, "write it as KEY=VALUE, such as fabric.hosts=128")
        })?;
        Ok(Self::new(key, value.trim().trim_matches('"'), &origin))
    }
}

/// The entries that hold for all variants, and those of each with where it starts.
#[derive(Default)]
pub(crate) struct Entries {
    pub(crate) common: Vec<Entry>,
    pub(crate) variants: Vec<(String, Vec<Entry>)>,
}

struct Reader<'a> {
    file: &'a str,
    /// Where lines end. Counting them anew for each key would take minutes in a long file.
    ends: Vec<usize>,
}

impl Entries {
    pub(crate) fn parse(file: &str, text: &str) -> Result<Self, Mistake> {
        // A page that it was copied from may have had no-break spaces.
        let text = text.replace('\u{A0}', " ");
        let text = &String::from_iter(text.split_inclusive('\n').map(quote_bare_value));
        let ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let (reader, mut entries) = (Reader { file, ends }, Self::default());
        let table = DeTable::parse(text).map_err(|error| {
            let problem = format!(
                "{}; write each key as key = \"value\", with straight quotes",
                error.message()
            );
            Mistake::at(reader.origin(error.span().map_or(0, |span| span.start)), problem)
        })?;
        let mut table = table.into_inner();
        if let Some(variants) = table.remove("variant") {
            let misplaced = |offset| {
                Mistake::at(
                    reader.origin(offset),
                    "start each variant with [[variant]], in double brackets",
                )
            };
            for variant in variants
                .get_ref()
                .as_array()
                .ok_or_else(|| misplaced(variants.span().start))?
                .iter()
            {
                let (start, mut own) = (variant.span().start, Vec::new());
                reader.flatten(
                    "",
                    variant.get_ref().as_table().ok_or_else(|| misplaced(start))?,
                    &mut own,
                )?;
                entries.variants.push((reader.origin(start), own));
            }
        }
        reader.flatten("", &table, &mut entries.common)?;
        Ok(entries)
    }
}

impl Reader<'_> {
    fn origin(&self, offset: usize) -> String {
        format!("{}: line {}", self.file, 1 + self.ends.partition_point(|&end| end < offset))
    }

    fn flatten(
        &self,
        prefix: &str,
        table: &DeTable<'_>,
        out: &mut Vec<Entry>,
    ) -> Result<(), Mistake> {
        for (name, value) in table {
            let (key, origin) = (
                format!("{prefix}{}", name.get_ref().replace('-', "_")),
                self.origin(name.span().start),
            );
            let value = match value.get_ref() {
                DeValue::Table(section) if !section.is_empty() => {
                    self.flatten(&format!("{key}."), section, out)?;
                    continue;
                }
                DeValue::Table(_) => continue,
                DeValue::Array(items) => items
                    .iter()
                    .map(|item| scalar(item.get_ref()))
                    .collect::<Option<Vec<_>>>()
                    .map(|items| items.join(";")),
                value => scalar(value),
            };
            let value = value.ok_or_else(|| {
                Mistake::at(
                    &origin,
                    format!(
                        "{key} takes a string, a number or a boolean; only [[variant]] is repeated"
                    ),
                )
            })?;
            if out.len() == MAX_ENTRIES {
                return Err(Mistake::at(&origin, "too many keys; check that this is a scenario"));
            }
            out.push(Entry { key, value, origin });
        }
        Ok(())
    }
}

/// Several times as many as there are keys.
const MAX_ENTRIES: usize = 256;

fn scalar(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(number.to_string()),
        DeValue::Float(number) => Some(number.to_string()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    }
}

/// TOML wants quotes around `100G`, and people leave them out.
fn quote_bare_value(line: &str) -> Cow<'_, str> {
    let (code, rest) = line.split_at(line.find(['#', '\n']).unwrap_or(line.len()));
    let is_plain = |c: char| c.is_alphanumeric() || " \t._,:=/%-".contains(c);
    match code.split_once('=').map(|(key, value)| (key, value.trim())) {
        Some((key, value))
            if code.chars().all(is_plain)
                && !value.is_empty()
                && DeValue::parse(value).is_err() =>
        {
            format!("{key}= \"{value}\" {rest}").into()
        }
        _ => line.into(),
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_file_that_is_full_of_variants_is_read_quickly_and_with_their_lines() {
        let start = Instant::now();
        let Entries { variants, .. } =
            Entries::parse("f", &"[[variant]]\n".repeat(87_000)).unwrap();
        assert_eq!([&variants[0].0, &variants[86_999].0], ["f: line 1", "f: line 87000"]);
        assert!(start.elapsed() < Duration::from_secs(20));
    }
}
