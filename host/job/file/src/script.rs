//! The job of a program that starts it and is its trainer, as with `sateen.start()`.

use std::path::{Path, PathBuf};

use sateen_model::choices;
use sateen_spec::Group;
use sateen_text::{Problem, Problems};

use crate::JobFile;
use crate::document::{Node, Value};
use crate::keys::read_file;

/// What errors call a dictionary of keys.
const PLACE: &str = "sateen.start()";
/// The program's group, in a job that has no trainers of its own.
const TRAINERS: &str = "workers";

pub enum Source<'a> {
    File(&'a Path),
    /// The keys of a job file, and the folder to which their paths are relative.
    Keys(&'a serde_json::Value, PathBuf),
}

pub struct ScriptJob {
    pub file: JobFile,
    /// The attached group of which the program is instance 0.
    pub group: String,
    /// Whether the job was given no name, and so has the default one.
    pub is_nameless: bool,
}

impl ScriptJob {
    /// The program takes the place of `group`, or else of the job's only trainers.
    pub fn read(source: Source<'_>, name: &str, group: Option<&str>) -> Result<Self, Problems> {
        let (mut root, folder) = match source {
            Source::File(path) => {
                let (text, folder) = read_file(path)?;
                (Node::parse(&path.display().to_string(), &text)?, folder)
            }
            Source::Keys(keys, folder) => (Node::from_json(keys, PLACE)?, folder),
        };
        let is_nameless = root.default("name", Value::Text(name.into()));
        root.default("servers", Value::Table(Vec::new()));
        let mut file = JobFile::of(root, &folder)?;
        let group = take_place(&mut file.job.groups, group)
            .map_err(|message| Problem { message, ..file.problem(&["groups"], String::new()) })?;
        Ok(Self { file, group, is_nameless })
    }
}

/// Makes the chosen group an attached one, and returns its name.
fn take_place(groups: &mut Vec<Group>, wanted: Option<&str>) -> Result<String, String> {
    let trainers = Vec::from_iter(groups.iter().filter(|it| it.trainer).map(|it| it.name.as_str()));
    let name = match (wanted, &trainers[..]) {
        (_, []) => wanted.unwrap_or(TRAINERS),
        (None, [only]) => only,
        (Some(name), all) if all.contains(&name) => name,
        (Some(name), all) => {
            return Err(format!(
                "`{name}` is no group of trainers; {}",
                choices(name, all.iter().copied())
            ));
        }
        (None, all) => {
            return Err(format!(
                "say with `group=` which of `{}` this process is",
                all.join("`, `")
            ));
        }
    }
    .to_owned();
    // Nothing would start the program again, so its failure is the job's.
    let own = Group { trainer: true, max_restarts: 0, ..Group::attached(&name) };
    match groups.iter_mut().find(|it| it.name == name) {
        None if sateen_spec::is_name(&name)
            && ![sateen_spec::SERVERS, sateen_spec::MASTER].contains(&&*name) =>
        {
            groups.push(own)
        }
        None => return Err(format!("`{name}` cannot be the name of a group")),
        Some(group) if !group.trainer => {
            return Err(format!("`{name}` is this process's group, so it needs `trainer = true`"));
        }
        Some(group) if group.attached && group.instances > 1 => {}
        Some(group) => *group = Group { after: group.after.clone(), ready: group.ready, ..own },
    }
    Ok(name)
}
