//! Issuing and revoking a running job's tickets.

use std::io;
use std::path::Path;
use std::sync::Arc;

use sateen_credentials::{Certificates, Credentials, Ticket, Token};
use sateen_model::{Command, Error};

use crate::JobHandle;

impl JobHandle {
    /// Writes a new ticket to `path`. Returns whether it works from other machines.
    pub async fn issue_ticket(&self, path: &Path) -> Result<bool, Error> {
        if path.metadata().is_ok_and(|file| file.len() > 0) {
            let kept = |error| Error::bad_input(format!("{error}. The file is left as it is"));
            Ticket::read(path).map_err(kept)?;
        }
        let certificates = Certificates::read(&self.dir.ticket_certificates())?.map(Arc::new);
        let credentials = Credentials { token: Token::generate()?, certificates };
        let digest = Token::digest(credentials.token.bytes());
        let addresses = self.command(&Command::IssueTicket(digest)).await?;
        let addresses: Vec<String> = serde_json::from_str(&addresses).map_err(io::Error::from)?;
        let (master, servers) =
            addresses.split_first().ok_or_else(|| Error::failed("the master has no address"))?;
        let (job, master, servers) =
            (self.dir.stored_job()?.terms(), master.clone(), servers.to_vec());
        let ticket = Ticket { job, master, servers, credentials };
        if let Err(error) = ticket.write(path) {
            self.command(&Command::RevokeTicket(Some(digest))).await?;
            return Err(Error::bad_input(error));
        }
        Ok(ticket.credentials.certificates.is_some())
    }

    /// Revokes the ticket in `path`, or else all. Returns a line for the user.
    pub async fn revoke_ticket(&self, path: Option<&Path>) -> Result<String, Error> {
        let Some(path) = path else { return self.command(&Command::RevokeTicket(None)).await };
        let ticket = Ticket::read(path).map_err(Error::bad_input)?;
        if ticket.job.run_id != self.dir.stored_job()?.terms().run_id {
            let (path, name) = (path.display(), self.dir.name());
            return Err(Error::bad_input(format!("{path} is no ticket for this run of `{name}`")));
        }
        self.command(&Command::RevokeTicket(Some(ticket.digest()))).await
    }
}
