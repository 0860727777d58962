//! From the variants in a file to those that a command line asks for.

use std::path::Path;

use anyrdma_protocol::plugin::unknown;

use super::entries::{Entries, Entry};
use super::{Mistake, Plugins, Setup, keys};
use crate::Results;

const MAX_VARIANTS: usize = 256;

/// How to depart from a scenario's file. Lists may also be joined by commas.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Choices {
    /// Each a `KEY=VALUE` for every variant.
    pub set: Vec<String>,
    /// The variants to keep, if not all.
    pub variants: Vec<String>,
    /// Algorithms to compare. Each is tried on each of `variants`. If that is empty, one starts
    /// from the variant of its name, or else from the keys that all have in common.
    pub cc: Vec<String>,
    /// Path policies to try with each variant.
    pub paths: Vec<String>,
    /// Each a `KEY=VALUE,VALUE...` to try with each variant.
    pub sweeps: Vec<String>,
    /// The number of real hosts to run on. Of the fabric's keys, only `rate` then holds.
    pub real_hosts: Option<usize>,
}

#[derive(Clone, Default)]
struct Draft {
    name: String,
    origin: String,
    baseline: Option<String>,
    entries: Vec<Entry>,
    /// What flags have asked for, which comes after `--set`.
    tried: Vec<Entry>,
}

impl Draft {
    fn trying(&self, entry: Entry, name: String) -> Self {
        let (origin, tried) = (entry.origin.clone(), [&self.tried[..], &[entry]].concat());
        Self { name, origin, baseline: None, entries: self.entries.clone(), tried }
    }
}

pub(crate) struct Drafts<'a> {
    directory: &'a Path,
    choices: &'a Choices,
    plugins: &'a Plugins,
    /// What an algorithm starts from that no variant is named after.
    common: Draft,
    all: Vec<Draft>,
}

impl<'a> Drafts<'a> {
    pub(crate) fn new(directory: &'a Path, choices: &'a Choices, plugins: &'a Plugins) -> Self {
        Self { directory, choices, plugins, common: Draft::default(), all: Vec::new() }
    }

    pub(crate) fn read(&mut self, file: &str, text: &str) -> Result<(), Mistake> {
        let Entries { common, mut variants } = Entries::parse(file, text)?;
        // A mistake here comes first, as it does in the file.
        Setup::new(&common, self.directory, self.plugins)?;
        if variants.is_empty() && common.is_empty() {
            return Err(Mistake::at(file, "it sets nothing; start from one in configs/scenarios"));
        } else if variants.is_empty() {
            variants.push((file.to_owned(), Vec::new()));
        }
        check_count(variants.len(), file)?;
        for (origin, mut own) in variants {
            let given = own.extract_if(.., |entry| entry.key == "name").next();
            let mut draft =
                Draft { origin, entries: [&common[..], &own].concat(), ..Draft::default() };
            let (setup, _) = self.build(&draft)?;
            draft.name =
                given.map_or_else(|| setup.endpoint.cc[0].name().to_owned(), |entry| entry.value);
            self.all.push(draft);
        }
        self.common.entries = common;
        check_names(&self.all)
    }

    pub(crate) fn recall(&mut self, file: &str, results: &Results) -> Result<(), Mistake> {
        check_count(results.variants.len(), file)?;
        self.all.extend(results.variants.iter().map(|variant| Draft {
            name: variant.variant.clone(),
            origin: file.to_owned(),
            baseline: variant.baseline.clone(),
            entries:
                variant.settings.iter().map(|(key, value)| Entry::new(key, value, file)).collect(),
            tried: Vec::new(),
        }));
        let is_shared = |entry: &&Entry| {
            results
                .variants
                .iter()
                .all(|variant| variant.settings.get(&entry.key) == Some(&entry.value))
        };
        self.common.entries = self.all[0].entries.iter().filter(is_shared).cloned().collect();
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<Vec<Setup>, Mistake> {
        let Choices { set, variants, cc, paths, sweeps, .. } = self.choices;
        let sets_cc = |pair: &&String| {
            pair.split('=').next().is_some_and(|key| {
                keys::resolve(key.trim()).is_ok_and(|key| key.name == "endpoint.cc")
            })
        };
        if let Some(pair) = set.iter().find(sets_cc).filter(|_| !cc.is_empty()) {
            return Err(Mistake(format!(
                "--set {pair} and --cc both choose the algorithm; keep one"
            )));
        }
        self.keep(variants)?;
        match policies(cc) {
            algorithms if variants.is_empty() && !algorithms.is_empty() => {
                self.replace(&algorithms)?
            }
            algorithms => self.multiply("--cc", "cc", &algorithms, "")?,
        }
        self.multiply("--paths", "paths", &policies(paths), "")?;
        let mut rivals = self.all.len();
        for sweep in sweeps {
            let Entry { key, value, origin } = Entry::from_flag("--sweep", sweep)?;
            let label = format!("{}=", key.rsplit('.').next().unwrap_or_default());
            self.multiply(&origin, &key, &policies(&[value]), &label)?;
            if rivals == 1 {
                rivals = self.all.len();
            }
        }
        check_names(&self.all)?;
        let is_known = |name: &&String| self.all.iter().any(|draft| draft.name == **name);
        let checked = self.all.iter().enumerate().map(|(nth, draft)| {
            // Rivals meet at each point of a sweep. A lone variant's first sweep makes its rivals.
            let first = nth - nth % rivals;
            let was_first =
                draft.baseline.is_none() && self.all.iter().any(|draft| draft.baseline.is_some());
            let baseline = draft.baseline.as_ref().filter(is_known);
            let baseline =
                baseline.or((first < nth && !was_first).then_some(&self.all[first].name));
            let mut setup = self.check(draft)?;
            (setup.name, setup.baseline) = (draft.name.clone(), baseline.cloned());
            Ok(setup)
        });
        let setups = checked.collect::<Result<Vec<_>, _>>()?;
        match setups.iter().position(|setup| setup.metric != setups[0].metric) {
            Some(nth) => Err(Mistake::at(
                &self.all[nth].origin,
                "all variants are judged by one metric; set it at the top of the file",
            )),
            None => Ok(setups),
        }
    }

    fn keep(&mut self, lists: &[String]) -> Result<(), Mistake> {
        let known = || self.all.iter().map(|draft| &*draft.name);
        let is_known = |name: &str| known().any(|known| known == name);
        let names =
            lists.iter().flat_map(|list| list.split(if is_known(list) { '\n' } else { ',' }));
        let names = Vec::from_iter(names);
        if let Some(name) = names.iter().find(|name| !is_known(name)) {
            return Err(Mistake(unknown("variant", name, known())));
        }
        self.all.retain(|draft| names.is_empty() || names.contains(&&*draft.name));
        self.all.sort_by_key(|draft| names.iter().position(|name| *name == draft.name));
        Ok(())
    }

    fn replace(&mut self, algorithms: &[String]) -> Result<(), Mistake> {
        check_count(algorithms.len(), "--cc")?;
        let draft = |choice: &String| {
            let name = choice.split(':').next().unwrap_or_default();
            match self.all.iter().find(|draft| draft.name == name) {
                // Its parameters are part of what the file says of it.
                Some(own) if name == choice => Draft { baseline: None, ..own.clone() },
                own => own
                    .unwrap_or(&self.common)
                    .trying(Entry::new("cc", choice, "--cc"), choice.clone()),
            }
        };
        self.all = algorithms.iter().map(draft).collect();
        Ok(())
    }

    /// Gives every variant each of `values`.
    fn multiply(
        &mut self,
        origin: &str,
        key: &str,
        values: &[String],
        label: &str,
    ) -> Result<(), Mistake> {
        check_count(self.all.len() * values.len(), origin)?;
        let all_with = |value| {
            self.all.iter().map(move |draft| {
                draft.trying(
                    Entry::new(key, value, origin),
                    format!("{}/{label}{value}", draft.name),
                )
            })
        };
        if !values.is_empty() {
            self.all = values.iter().map(String::as_str).flat_map(all_with).collect();
        }
        Ok(())
    }

    fn build(&self, draft: &Draft) -> Result<(Setup, Vec<Entry>), Mistake> {
        let changes = self.choices.set.iter().map(|pair| Entry::from_flag("--set", pair));
        let changes = changes.collect::<Result<Vec<_>, _>>()?;
        let mut entries = [&draft.entries[..], &changes, &draft.tried].concat();
        let mut setup = Setup::new(&entries, self.directory, self.plugins)?;
        if let Some(count) = self.choices.real_hosts {
            entries.retain(|entry| entry.key == "fabric.rate" || !entry.key.starts_with("fabric."));
            entries.push(Entry::new("fabric.hosts", &count.to_string(), "--hosts"));
            setup = Setup::new(&entries, self.directory, self.plugins)?;
        }
        Ok((setup, entries))
    }

    fn check(&self, draft: &Draft) -> Result<Setup, Mistake> {
        let (setup, entries) = self.build(draft)?;
        setup.check().map_err(|(keys, problem)| {
            let is_to_blame = |entry: &&Entry| {
                keys::resolve(&entry.key).is_ok_and(|key| keys.contains(&key.name))
            };
            let problem = match self.choices.real_hosts {
                Some(_) => problem.replace("raise fabric.hosts", "list more hosts"),
                None => problem,
            };
            Mistake::at(
                entries.iter().rfind(is_to_blame).map_or(&draft.origin, |entry| &entry.origin),
                problem,
            )
        })?;
        Ok(setup)
    }
}

/// Splits at commas, but for those between a policy's parameters.
fn policies(lists: &[String]) -> Vec<String> {
    let mut policies = Vec::<String>::new();
    for item in lists.iter().flat_map(|list| list.split(',')).map(str::trim) {
        match policies.last_mut() {
            Some(last) if item.contains('=') && !item.contains(':') => *last += &format!(",{item}"),
            _ => policies.push(item.to_owned()),
        }
    }
    policies
}

fn check_count(count: usize, origin: &str) -> Result<(), Mistake> {
    if count <= MAX_VARIANTS {
        return Ok(());
    }
    Err(Mistake::at(
        origin,
        format!("that makes {count} variants, but the limit is {MAX_VARIANTS}; split the run"),
    ))
}

fn check_names(drafts: &[Draft]) -> Result<(), Mistake> {
    for (nth, Draft { name, origin, .. }) in drafts.iter().enumerate() {
        let is_taken = drafts[..nth].iter().any(|other| other.name == *name);
        if is_taken || !(1..=1000).contains(&name.len()) || name.contains(char::is_control) {
            let advice = "give this variant a name of its own, on one line of up to 1,000 bytes";
            return Err(Mistake::at(origin, format!("{advice}, in place of {name:.80?}")));
        }
    }
    Ok(())
}
