//! Where the recipes keep their entries. An entry's name identifies the launch that made it.

use sateen_model::store::StoreError;
use sateen_model::{ContainerId, LaunchId};
use sateen_spec::{NAME_RULE, is_name};

use crate::Result;

/// The root of all the recipes' entries.
pub const RECIPES: &str = "/sateen";
pub(crate) const LIVE: &str = "/sateen/live";
pub(crate) const SERVICES: &str = "/sateen/services";
pub(crate) const ELECTIONS: &str = "/sateen/elections";
pub(crate) const LOCKS: &str = "/sateen/locks";

/// The folder of one service, election or lock.
pub(crate) fn folder(kind: &str, name: &str) -> Result<String> {
    if is_name(name) {
        return Ok(format!("{kind}/{name}"));
    }
    let shown: String = name.chars().take(80).collect();
    Err(StoreError::Invalid(format!("{shown:?} is not a name of {NAME_RULE}")))
}

/// `GROUP@INSTANCE@LAUNCH@TAG`. The random tag lets a creator find its entry if the answer is lost.
pub(crate) fn fresh_name(LaunchId { id, launch }: &LaunchId) -> String {
    format!("{}@{}@{launch}@{:016x}", id.group, id.instance, fastrand::u64(..))
}

pub(crate) fn owner_of(name: &str) -> Option<LaunchId> {
    let mut parts = name.split('@');
    let id = ContainerId::new(parts.next()?, parts.next()?.parse().ok()?);
    Some(LaunchId { id, launch: parts.next()?.parse().ok()? })
}

#[cfg(test)]
mod properties {
    use sateen_cases::check;

    use super::*;

    #[test]
    fn a_name_tells_its_owner() {
        check(2000, |case| {
            let id = ContainerId::new(&case.name(), case.number() as u32);
            let owner = LaunchId { id, launch: case.number() };
            // The tag is not seeded.
            let name = fresh_name(&owner).rsplit_once('@').unwrap().0.to_owned() + "@0123abcd";
            assert_eq!(
                [owner_of(&fresh_name(&owner)), owner_of(&name)],
                [Some(owner.clone()), Some(owner)]
            );
            if let Some(other) = owner_of(&case.damage_text(&name)) {
                assert_eq!(owner_of(&fresh_name(&other)), Some(other));
            }
        });
    }
}
