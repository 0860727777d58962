//! The CSV: a row for each run, with all its settings.

use std::error::Error;

use serde_json::{Map, Value, json};

use crate::Results;

pub(crate) fn csv(results: &Results) -> Result<Vec<u8>, Box<dyn Error>> {
    let Results { format, scenario, mode, build, .. } = results;
    let (mut writer, mut columns) = (csv::Writer::from_writer(Vec::new()), Vec::new());
    for (variant, run) in results
        .variants
        .iter()
        .flat_map(|variant| variant.runs.iter().map(move |run| (variant, run)))
    {
        let parts = [
            json!({ "variant": variant.variant }),
            json!(run.figures),
            json!(run.real),
            json!({ "problem": run.problem, "format": format, "scenario": scenario, "mode": mode }),
            json!(build),
            json!(variant.settings),
        ];
        let mut row = Map::new();
        // The setting is the first seed, and the figure is this run's.
        for (key, value) in parts.iter().filter_map(Value::as_object).flatten() {
            row.entry(key).or_insert_with(|| value.clone());
        }
        if columns.is_empty() {
            columns.extend(row.keys().cloned());
            writer.write_record(columns.iter().map(|column| as_text(column)))?;
        }
        writer.write_record(columns.iter().map(|column| match row.get(column) {
            Some(Value::String(text)) => as_text(text),
            None | Some(Value::Null) => String::new(),
            Some(number) => number.to_string(),
        }))?;
    }
    Ok(writer.into_inner()?)
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. Where
/// semicolons separate, one starts a cell too.
fn as_text(text: &str) -> String {
    let guarded = text.split(';').map(|cell| {
        let is_formula =
            cell.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@', '\t', '\r']);
        format!("{}{cell}", if is_formula { "'" } else { "" })
    });
    Vec::from_iter(guarded).join(";")
}
