use anyrdma_lab::{Choices, Plugins, Results, Scenario};

/// Simulates one of the scenarios that we ship. `arguments` are variants to keep, and `KEY=VALUE` changes.
pub(crate) fn simulate(scenario: &str, arguments: &str) -> Results {
    let file = format!("{}/../../configs/scenarios/{scenario}.toml", env!("CARGO_MANIFEST_DIR"));
    let mut choices = Choices::default();
    (choices.set, choices.variants) =
        arguments.split_whitespace().map(str::to_owned).partition(|word| word.contains('='));
    Scenario::load(file.as_ref(), &choices, &Plugins::default()).unwrap().simulate(2, drop)
}
