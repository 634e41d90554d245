//! Notes: named texts that are replicated and saved with the model.

use sateen_model::{NoteChange, Reply, Request};

use crate::{Error, Job, Result};

impl Job {
    /// The note of this name, if there is one.
    ///
    /// Notes are part of the model. They are replicated, saved and rewound with it, and outlast a
    /// warm start. So a trainer can use one to record which data it has read.
    pub fn note(&self, name: &str) -> Result<Option<String>> {
        self.ask_for_note(Request::ReadNote(name.into()))
    }

    /// Compare-and-swap: sets a note to `text` if it still equals `seen`. Returns the note's text
    /// afterwards, so trainers that change it at once all learn which text has won.
    pub fn replace_note(&self, name: &str, seen: Option<&str>, text: &str) -> Result<String> {
        self.handle.trainer()?;
        let change = NoteChange::new(name, seen, text).map_err(Error::refused)?;
        self.ask_for_note(Request::ChangeNote(change))?
            .ok_or_else(|| Error::Invalid(format!("the job has no note `{name}` to replace")))
    }

    fn ask_for_note(&self, request: Request) -> Result<Option<String>> {
        match self.handle.ask("the servers".into(), request)? {
            Reply::Note(text) => Ok(text),
            other => Err(Error::unexpected(&other)),
        }
    }
}
