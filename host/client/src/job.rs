//! A connection to a running job.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sateen_credentials::Secrets;
use sateen_model::{Init, Kind, Parameter, Request};
use sateen_wire::Notice;

use crate::events::shorten;
use crate::handle::Handle;
use crate::{Dense, Error, Events, Gradient, Pieces, Result, Table, TableOptions};

/// A running job, as one of its containers or an outside reader sees it.
///
/// While a container is connected, the client sends heartbeats for it. If its process is paused for
/// the job's `heartbeat_timeout`, the container is killed, and counts as failed.
pub struct Job {
    pub(crate) handle: Arc<Handle>,
    instance: u32,
    /// `None` for the holder of a ticket.
    secrets: Option<Secrets>,
    /// Whether the servers have been told that this trainer has finished.
    has_left: AtomicBool,
}

impl Job {
    pub(crate) fn new(handle: Handle, secrets: Option<Secrets>) -> Self {
        let instance = handle.caller().map_or(0, |caller| caller.id.instance);
        Self { handle: Arc::new(handle), instance, secrets, has_left: false.into() }
    }

    /// This container's number in its group, from 0. It is 0 outside the job.
    pub fn instance(&self) -> u32 {
        self.instance
    }

    /// The size of this container's group. It is 1 outside the job.
    ///
    /// After a scaling, the value changes only once [`Events`] has delivered the new size.
    pub fn instances(&self) -> u32 {
        self.handle.instances.load(Relaxed)
    }

    /// Whether the job trains in sync mode.
    pub fn is_sync(&self) -> bool {
        self.handle.welcome.mode == sateen_model::Mode::Sync
    }

    /// Whether this connection can push and take steps.
    pub fn is_trainer(&self) -> bool {
        self.handle.client.pushes().is_some()
    }

    /// Whether this trainer was scaled away, and should exit. It turns true as its last step ends,
    /// or its last piece if it takes those.
    pub fn is_leaving(&self) -> bool {
        self.handle.client.pushes().is_some_and(|pushes| pushes.is_leaving())
    }

    /// Says that this container is ready, for a group with `ready = "signalled"`.
    pub fn ready(&self) -> Result<()> {
        self.handle.tell(Notice::Ready)
    }

    /// Says that this container cannot initialize. Exit next: it counts as failed, whatever its
    /// status, and is not restarted.
    pub fn give_up(&self, reason: &str) -> Result<()> {
        self.handle.tell(Notice::GiveUp(shorten(reason)))
    }

    /// Asks for the whole job to be stopped gracefully, as `sateen stop` does.
    pub fn stop_job(&self) -> Result<()> {
        self.handle.tell(Notice::StopJob)
    }

    /// Starts to listen for messages and changes. Read secrets after this, to miss no renewal.
    ///
    /// From now on, this container is told to stop by [`Event::Stop`](crate::Event::Stop). SIGTERM
    /// follows only when half of its `stop_grace` has passed.
    pub fn events(&self) -> Result<Events> {
        Events::open(&self.handle)
    }

    /// A secret's current value.
    pub fn secret(&self, name: &str) -> Option<Vec<u8>> {
        self.secrets.as_ref()?.get(name)
    }

    /// The steps that this trainer has ended, counted on from the checkpoint that the job resumed.
    /// For anyone else, the steps that all trainers have ended.
    pub fn current_step(&self) -> Result<u64> {
        self.handle
            .client
            .pushes()
            .map_or_else(|| self.handle.await_step(0), |pushes| Ok(pushes.step()))
    }

    /// The step at which the present data began: 0, or that of the last `--warm-start`. A loop over
    /// `n` batches runs from [`Self::current_step`] to this plus `n`.
    pub fn first_step(&self) -> Result<u64> {
        self.handle.ask("the servers".into(), Request::FirstStep).map(|reply| reply.step())
    }

    /// A random number that each `sateen run` draws anew. A rewind does not change it.
    pub fn run_id(&self) -> u64 {
        self.handle.run_id
    }

    /// For a group that splits its data by instance: from now on, it cannot be scaled below the
    /// returned size, and the refusal says `why`. All callers of one run get the same size.
    pub fn keep_instances(&self, why: &str) -> Result<u32> {
        let (caller, why) = (self.handle.caller()?, shorten(why));
        self.handle.call(async move |session| {
            session.ask_master(async |master| master.keep_instances(&caller, &why).await).await
        })
    }

    /// Opens a table. The first trainer creates it, and all trainers must give the same arguments.
    ///
    /// A reader gets the table as it is, and only `dim` must agree. If there is none of that name,
    /// a reader in the job waits for it, and one from outside gets an error. A group that the
    /// trainers start after creates it by [storing rows](Table::warm_start).
    pub fn table(&self, name: &str, dim: usize, optimizer: &str, init: Init) -> Result<Table> {
        self.table_with(name, dim, optimizer, init, TableOptions::default())
    }

    /// As [`Self::table`], with admission, eviction or 16-bit rows.
    pub fn table_with(
        &self,
        name: &str,
        dim: usize,
        optimizer: &str,
        init: Init,
        options: TableOptions,
    ) -> Result<Table> {
        let kind = Kind::Table { dim: dim.try_into().unwrap_or(u32::MAX), init };
        let table =
            Parameter::new(name, optimizer, kind).and_then(|it| it.stored_as(options.storage));
        Table::declare(&self.handle, table.map_err(Error::refused)?, options.transfer)
    }

    /// Opens a dense tensor, and waits until it has values.
    ///
    /// Values from a checkpoint win over `initial`, and the first trainer's win over the others'.
    /// A reader creates none, as with a [table](Self::table).
    pub fn dense(
        &self,
        name: &str,
        shape: &[usize],
        initial: &[f32],
        optimizer: &str,
    ) -> Result<Dense> {
        let kind = Kind::Dense { shape: shape.iter().map(|&side| side as u64).collect() };
        Dense::declare(
            &self.handle,
            Parameter::new(name, optimizer, kind).map_err(Error::refused)?,
            initial,
        )
    }

    /// Pushes each gradient in turn. After an error, `gradients` holds those that were not sent.
    pub fn push_all(&self, gradients: &mut VecDeque<Gradient>) -> Result<()> {
        while let Some(Gradient(gradient)) = gradients.front_mut() {
            self.handle.push(gradient)?;
            gradients.pop_front();
        }
        Ok(())
    }

    /// Ends this trainer's step, and returns when its pushes are applied.
    ///
    /// In sync mode that needs every other trainer to end the step too. In bounded mode, this waits
    /// until the trainer is at most `staleness` steps ahead. After an error, no step can succeed.
    ///
    /// Two errors are not final. [`Error::Full`] reports a refused push, and leaves the step open.
    /// After an interruption, the next call goes on waiting for the same step, unless a push came
    /// in between, or [`Self::current_step`] has shown that step to be over.
    pub fn step(&self) -> Result<()> {
        self.handle.step()
    }

    /// Takes ranges of `piece` records, out of `size`, for `epochs` passes. All trainers that give
    /// this `name` share them, and each takes the next when it is ready for one.
    ///
    /// A piece is finished when the trainer asks for the next, and the step of its last push is
    /// applied. If the trainer exits before that, another gets the piece. No step waits for a
    /// trainer that is waiting for a piece, so [`Self::current_step`] can jump.
    pub fn pieces(&self, name: &str, size: u64, piece: u64, epochs: u64) -> Result<Pieces> {
        Pieces::open(&self.handle, sateen_model::Pieces { name: name.into(), size, piece, epochs })
    }

    /// Drops a set of pieces, so that its name begins anew and no longer counts against the limit.
    pub fn forget_pieces(&self, name: &str) -> Result<()> {
        self.handle.trainer()?;
        self.handle.ask("the servers".into(), Request::ForgetPieces(name.into())).map(drop)
    }

    /// Waits until all trainers have ended `step` steps or have finished. Returns the job's step.
    pub fn wait_for_step(&self, step: u64) -> Result<u64> {
        self.handle.await_step(step)
    }

    /// Lets the other trainers go on without this one, which can still pull and report.
    ///
    /// Exiting with status 0 does the same. In sync mode, pushes since the last step are dropped.
    pub fn finish(&self) -> Result<()> {
        let Some(pushes) = self.handle.client.pushes() else {
            self.handle.conclude(Ok(()));
            return Ok(());
        };
        let trainer = pushes.trainer;
        if self.has_left.load(Relaxed) {
            return Ok(());
        }
        self.handle.wait(pushes.finish())?;
        self.handle.ask("the servers".into(), Request::Finish(trainer))?;
        self.has_left.store(true, Relaxed);
        self.handle.timesheet.finish();
        self.handle.conclude(Ok(()));
        Ok(())
    }

    /// Merges values into the metrics of `sateen status`.
    ///
    /// Only the first call waits for a silent master, for at most two seconds. Undelivered values
    /// are sent in the background, and dropping the connection waits for them.
    pub fn report(&self, metrics: &[(&str, f64)]) -> Result<()> {
        let metrics = metrics.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
        self.handle.call(async move |session| session.report(metrics).await)
    }

    /// Has `sateen status` count this time as waiting for other trainers, and not as compute. It
    /// is for a wait that the job does not see, such as an all-reduce.
    pub fn note_wait_for_others(&self, wait: Duration) {
        self.handle.timesheet.note_wait(wait);
    }

    /// Delivers the pushes and reports that are under way, and ends the connection. Every later
    /// call fails. Dropping the job, and all that came from it, does the same.
    pub fn close(&self) -> Result<()> {
        self.handle.conclude(Ok(()));
        self.handle.close()
    }

    /// As [`Self::close`], but an attached instance has then failed as `how` says, in words that
    /// follow its name.
    pub fn close_failed(&self, how: &str) -> Result<()> {
        self.handle.conclude(Err(shorten(how)));
        self.handle.close()
    }
}
