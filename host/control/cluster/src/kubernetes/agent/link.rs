//! The calling side of a connection to an agent.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sateen_machine::at_path;
use sateen_model::Refusal;
use sateen_wire::{CallError, PodStub};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::calls::{AgentStatus, CHUNK_BYTES, Call};
use super::files;

type Result<T = ()> = std::result::Result<T, CallError>;

/// The time limit for one call. Slower work goes on in the agent, and the call is repeated.
const CALL_LIMIT: Duration = Duration::from_secs(60);

/// A connection to an agent. A disk error on either side is reported as a refusal.
#[derive(Clone)]
pub(crate) struct AgentLink(pub(crate) PodStub);

fn failed(error: io::Error) -> CallError {
    Refusal::Failed(error.to_string()).into()
}

impl AgentLink {
    async fn exchange(&self, call: &Call, data: &[u8]) -> Result<Vec<u8>> {
        let late = |_| CallError::Lost(format!("the pod did not answer within {CALL_LIMIT:?}"));
        timeout(CALL_LIMIT, self.0.ask(call, data)).await.map_err(late)?
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, call: &Call, data: &[u8]) -> Result<T> {
        serde_json::from_slice(&self.exchange(call, data).await?).map_err(|error| {
            failed(io::Error::other(format!(
                "the pod's image has another version of Sateen: {error}"
            )))
        })
    }

    pub(crate) async fn look(&self) -> Result<AgentStatus> {
        self.ask(&Call::Look, &[]).await
    }

    /// The relative path and the size of each file below `folder`.
    pub(crate) async fn list(&self, folder: &Path) -> Result<BTreeMap<PathBuf, u64>> {
        let mut listed: BTreeMap<PathBuf, u64> = self.ask(&Call::List(folder.into()), &[]).await?;
        listed.retain(|path, _| files::leads_down(path));
        Ok(listed)
    }

    pub(crate) async fn remove(&self, folder: &Path) -> Result {
        self.ask(&Call::Remove(folder.into()), &[]).await
    }

    /// Writes a file that is small enough for one message.
    pub(crate) async fn write(&self, path: &Path, content: &[u8]) -> Result {
        self.ask(&Call::Write { path: path.into(), offset: 0, is_last: true }, content).await
    }

    pub(crate) async fn send(&self, own: &Path, theirs: &Path) -> Result {
        for offset in (0..).step_by(CHUNK_BYTES) {
            let chunk = files::read(own, offset).await.map_err(failed)?;
            let is_last = chunk.len() < CHUNK_BYTES;
            self.ask::<()>(&Call::Write { path: theirs.into(), offset, is_last }, &chunk).await?;
            if is_last {
                break;
            }
        }
        Ok(())
    }

    pub(crate) async fn send_folder(&self, own: &Path, theirs: &Path) -> Result {
        for name in files::list(own).await.map_err(failed)?.keys() {
            self.send(&own.join(name), &theirs.join(name)).await?;
        }
        Ok(())
    }

    pub(crate) async fn fetch(&self, theirs: &Path, own: &Path) -> Result {
        for offset in (0..).step_by(CHUNK_BYTES) {
            let chunk = self.exchange(&Call::Read { path: theirs.into(), offset }, &[]).await?;
            let is_last = chunk.len() < CHUNK_BYTES;
            files::write(own, offset, chunk, is_last).await.map_err(failed)?;
            if is_last {
                break;
            }
        }
        Ok(())
    }

    /// Updates the local copies of append-only files, and removes those that the pod has removed.
    /// `wanted` selects files by their relative paths.
    pub(crate) async fn mirror(
        &self,
        theirs: &Path,
        own: &Path,
        wanted: impl Fn(&Path) -> bool,
    ) -> Result {
        let (listed, copied) = (self.list(theirs).await?, files::list(own).await.map_err(failed)?);
        for gone in copied.keys().filter(|name| wanted(name) && !listed.contains_key(*name)) {
            fs::remove_file(own.join(gone)).map_err(at_path(own)).map_err(failed)?;
        }
        for (name, &size) in listed.iter().filter(|(name, _)| wanted(name)) {
            let (mut offset, copy) = (copied.get(name).copied().unwrap_or(0), own.join(name));
            let append = |chunk: &[u8]| {
                let append = || {
                    copy.parent().map_or(Ok(()), fs::create_dir_all)?;
                    File::options().create(true).append(true).open(&copy)?.write_all(chunk)
                };
                append().map_err(at_path(&copy)).map_err(failed)
            };
            if !copied.contains_key(name) {
                append(&[])?;
            }
            while offset < size {
                let chunk =
                    match self.exchange(&Call::Read { path: theirs.join(name), offset }, &[]).await
                    {
                        Ok(chunk) if !chunk.is_empty() => chunk,
                        Err(lost @ CallError::Lost(_)) => return Err(lost),
                        // The file has been removed since it was listed.
                        _ => break,
                    };
                append(&chunk)?;
                offset += chunk.len() as u64;
            }
        }
        Ok(())
    }
}
