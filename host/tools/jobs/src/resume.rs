//! What a job resumes from: `--resume` and `--warm-start`, with `--rename` and `--drop`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sateen_checkpoint::Manifest;
use sateen_model::choices;

#[derive(Clone, Debug)]
pub struct Resume {
    /// A checkpoint, or a folder of them.
    pub from: PathBuf,
    /// Whether the data is new, so that every position in the data is reset.
    pub is_warm_start: bool,
    /// Old and new names. In these and in `drops`, a closing `*` stands for the rest of a name.
    pub renames: Vec<(String, String)>,
    pub drops: Vec<String>,
}

/// The part of `name` that a closing `*` in `pattern` stands for, if the pattern matches.
fn rest_of<'a>(name: &'a str, pattern: &str) -> Option<&'a str> {
    match pattern.strip_suffix('*') {
        Some(start) => name.strip_prefix(start),
        None => (name == pattern).then_some(""),
    }
}

impl Resume {
    /// Maps each renamed parameter to its new name, and each dropped one to `None`. If several
    /// options match a name, the most specific one wins.
    pub(crate) fn renamed(
        &self,
        manifest: &Manifest,
    ) -> Result<BTreeMap<String, Option<String>>, String> {
        let names = || manifest.model().map(|saved| saved.parameter.name());
        let renames = self.renames.iter().map(|(old, new)| (old.as_str(), Some(new.as_str())));
        let rules =
            Vec::from_iter(renames.chain(self.drops.iter().map(|old| (old.as_str(), None))));
        for (place, &(old, new)) in rules.iter().enumerate() {
            let option = new.map_or(format!("--drop {old}"), |new| format!("--rename {old}={new}"));
            if new.is_some_and(|new| new.ends_with('*') != old.ends_with('*')) {
                return Err(format!("`{option}` needs a closing * on both sides, or on neither"));
            }
            if rules[..place].iter().any(|earlier| earlier.0 == old && earlier.1 != new) {
                return Err(format!("`{option}` contradicts another option for `{old}`"));
            }
            if !names().any(|name| rest_of(name, old).is_some()) {
                return Err(format!("`{option}` matches no parameter; {}", choices(old, names())));
            }
        }
        let (mut renamed, mut taken) = (BTreeMap::new(), BTreeMap::new());
        for parameter in manifest.model().map(|saved| &saved.parameter) {
            let name = parameter.name();
            let matching =
                rules.iter().filter_map(|&(old, new)| Some((rest_of(name, old)?, old, new)));
            let new = match matching.min_by_key(|(rest, old, _)| (rest.len(), old.ends_with('*'))) {
                Some((rest, _, new)) => {
                    new.map(|it| format!("{}{rest}", it.strip_suffix('*').unwrap_or(it)))
                }
                None => Some(name.to_owned()),
            };
            if let Some(new) = &new {
                parameter
                    .renamed(new)
                    .map_err(|why| format!("`{name}` cannot be renamed: {why}"))?;
                if let Some(other) = taken.insert(new.clone(), name) {
                    return Err(format!(
                        "`{other}` and `{name}` would both be called `{new}`; `--drop` leaves one out"
                    ));
                }
            }
            if new.as_deref() != Some(name) {
                renamed.insert(name.to_owned(), new);
            }
        }
        Ok(renamed)
    }
}
