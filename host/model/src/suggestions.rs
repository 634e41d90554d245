//! What to tell a user who has given a name that is unknown.

use crate::Refusal;

/// The most alternatives that a message lists, since a person will not read more.
const MAX_LISTED: usize = 20;
/// The longest name to compare. Edit distance costs time and memory with the product of lengths.
const MAX_COMPARED_BYTES: usize = 1024;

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

pub fn unknown_group<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Refusal {
    Refusal::Invalid(format!("the job has no group `{name}`; {}", choices(name, known)))
}

pub fn unknown_instance(group: &str, instance: impl std::fmt::Display, size: u32) -> Refusal {
    Refusal::Invalid(match size {
        0 => format!("`{group}` has no instances"),
        1 => format!("`{group}` has no instance `{instance}`; its only one is 0"),
        _ => format!("`{group}` has no instance `{instance}`; they go from 0 to {}", size - 1),
    })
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
