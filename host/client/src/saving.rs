//! Asks the master for a checkpoint.

use std::path::{self, Path, PathBuf};

use sateen_model::{Command, Refusal};
use sateen_wire::{MasterStub, Way};

use crate::{Error, Job, Result};

impl Job {
    /// Saves a checkpoint in `folder`, or else in the job's own, and returns its path when done. A
    /// sync trainer gets exactly the step that it is in, without that step's pushes and edits.
    pub fn save(&self, folder: Option<&Path>) -> Result<PathBuf> {
        let wrong = |error| Error::Invalid(format!("the folder of a checkpoint: {error}"));
        let folder = folder.map(path::absolute).transpose().map_err(wrong)?;
        self.handle.drain()?;
        let (caller, request) = (self.handle.caller().ok(), fastrand::u64(..));
        let saved = self.handle.call(async move |session| {
            let save = async |master: &MasterStub| match &caller {
                Some(caller) => master.save(caller, folder.as_deref(), request).await,
                // A caller outside the job needs the master's token, and sends a command.
                None => {
                    let Way::Folder(dir) = &session.way else {
                        let why = "a ticket gives a reader no right to save the job";
                        return Err(Refusal::Invalid(why.into()).into());
                    };
                    let stored = dir.stored_job().map_err(|it| Refusal::Failed(it.to_string()))?;
                    let folder = folder.clone().unwrap_or_else(|| dir.checkpoints_of(&stored.job));
                    let master = MasterStub::connect_to_command(dir).await?;
                    master.command(request, &Command::Save(folder)).await
                }
            };
            session.ask_master(save).await
        });
        saved.map(PathBuf::from)
    }
}
