//! The log levels that have been set, for the job and for its groups.

use std::collections::BTreeMap;

use sateen_model::{Level, Levels, Refusal};
use serde::{Deserialize, Serialize};

const MAX_SET: usize = 256;
const MAX_LOGGER_BYTES: usize = 128;

/// The levels by group and logger, where `None` stands for all groups or all loggers.
#[derive(Default, Serialize, Deserialize)]
pub struct LogLevels(
    #[serde(with = "crate::pairs")] BTreeMap<(Option<String>, Option<String>), Level>,
);

impl LogLevels {
    /// A change for all groups replaces what single groups had for that logger.
    pub fn set(
        &mut self,
        group: Option<String>,
        logger: Option<String>,
        level: Option<Level>,
    ) -> Result<(), Refusal> {
        let is_plain = |name: &String| {
            let plain = |byte: u8| byte.is_ascii_graphic() && !b",=".contains(&byte);
            (1..=MAX_LOGGER_BYTES).contains(&name.len()) && name.bytes().all(plain)
        };
        if !logger.iter().all(is_plain) {
            return Err(Refusal::Invalid(format!(
                "a logger's name takes 1 to {MAX_LOGGER_BYTES} visible ASCII characters, without `,` or `=`"
            )));
        }
        let mut set = self.0.clone();
        set.retain(|(own, name), _| *name != logger || (group.is_some() && *own != group));
        set.extend(level.map(|level| ((group, logger), level)));
        if set.len() > MAX_SET {
            return Err(Refusal::Invalid(format!("a job can have at most {MAX_SET} log levels")));
        }
        self.0 = set;
        Ok(())
    }

    pub fn of(&self, group: &str) -> Levels {
        let mut levels = Levels::default();
        // Job-wide levels sort first, so a group's own levels override them.
        let set = self.0.iter().filter(|((own, _), _)| own.as_ref().is_none_or(|own| own == group));
        for ((_, logger), &level) in set {
            match logger {
                Some(logger) => _ = levels.loggers.insert(logger.clone(), level),
                None => levels.default = level,
            }
        }
        levels
    }
}
