//! What is wrong with a job file, and where.

use std::fmt;

/// Names no more alternatives than a person will read.
const MAX_LISTED: usize = 20;
/// A comparison takes time and memory with the product of two lengths.
const MAX_COMPARED_BYTES: usize = 1024;

/// One fault, in the form `job.toml:7: what is wrong`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// A file with its line, or a `--set` argument.
    pub place: String,
    pub message: String,
}

/// Every fault that was found, so that one round of edits can mend them all.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Problems(pub Vec<Problem>);

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.0.iter().map(|Problem { place, message }| format!("{place}: {message}"));
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}

/// The end of a message about an unknown name: the nearest right spelling, or else the choices.
pub fn suggest<'a>(wrong: &str, right: impl IntoIterator<Item = &'a str>) -> String {
    let right: Vec<&str> = right.into_iter().collect();
    nearest(wrong, &right).unwrap_or_else(|| list(&right))
}

/// As [`suggest`], but always with the choices, for names that no manual lists.
pub fn choices<'a>(wrong: &str, right: impl IntoIterator<Item = &'a str>) -> String {
    let right: Vec<&str> = right.into_iter().collect();
    let nearest = nearest(wrong, &right).map(|nearest| format!("; {nearest}"));
    list(&right) + &nearest.unwrap_or_default()
}

fn nearest(wrong: &str, right: &[&str]) -> Option<String> {
    if wrong.len() > MAX_COMPARED_BYTES {
        return None;
    }
    let lower = wrong.to_lowercase();
    let likeness = |name: &str| {
        let typo = strsim::damerau_levenshtein(&lower, name) <= 1.max(name.len() / 4);
        let spelled_out = lower.split(['_', '-']).flat_map(|word| word.get(..1)).eq(letters(name));
        strsim::jaro_winkler(&lower, name) + if typo || spelled_out { 1.0 } else { 0.0 }
    };
    let nearest = right.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    (likeness(nearest) > 0.8).then(|| format!("did you mean `{nearest}`?"))
}

fn list(right: &[&str]) -> String {
    let listed: Vec<String> = right.iter().take(MAX_LISTED).map(|it| format!("`{it}`")).collect();
    match right.len() {
        0 => "there are none".into(),
        1..=MAX_LISTED => format!("the choices are {}", listed.join(", ")),
        _ => format!("the choices are {}, …", listed.join(", ")),
    }
}

fn letters(name: &str) -> impl Iterator<Item = &str> {
    name.char_indices().map(|(start, letter)| &name[start..start + letter.len_utf8()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_spellings_are_found_and_far_ones_get_the_choices() {
        let right = ["lr", "lr_decay", "eps"];
        for (wrong, near) in
            [("rl", "lr"), ("LR", "lr"), ("learning_rate", "lr"), ("epsilon", "eps")]
        {
            assert_eq!(suggest(wrong, right), format!("did you mean `{near}`?"));
        }
        assert_eq!(suggest("momentum", right), "the choices are `lr`, `lr_decay`, `eps`");
    }
}
