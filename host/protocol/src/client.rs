//! A client's side of the data path.
//!
//! Any thread can use a [`Client`], whose calls only leave work in its outbox. One [`Courier`]
//! carries that work out. All that has gathered between two of its turns shares frames.

mod courier;
mod offers;
mod outbox;
mod packing;
mod pull;
mod pushes;
mod scatter;
mod steps;

use std::sync::Arc;

use futures::FutureExt;
use sateen_model::{
    Answer, Hand, Parameter, Pieces, Precision, Query, Refusal, Reply, Request, ShardId, Take,
};
use tokio::sync::oneshot;

use crate::{Keys, Parts};
pub use courier::Courier;
use outbox::{Errand, Outbox};
pub use pull::Pull;
pub use pushes::{Push, Pushes, ReadGuard};

/// Why a client's call failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// There was no answer within the job's `training.timeout`.
    #[error("{0}")]
    TimedOut(String),
    #[error("the connection to the job is closed")]
    Closed,
}

type Result<T> = std::result::Result<T, Error>;

pub struct Client {
    outbox: Outbox,
    /// The trainer's step and its pushes in flight. `None` unless this is a trainer.
    pushes: Option<Arc<Pushes>>,
}

/// A request for a piece. It outlives an interrupted wait, since its answer gives the step.
pub struct Taking(oneshot::Receiver<Result<Reply>>);

impl Taking {
    pub async fn reply(&mut self) -> Result<Reply> {
        (&mut self.0).await.unwrap_or(Err(Error::Closed))
    }
}

impl Client {
    pub fn new(pushes: Option<Pushes>) -> Arc<Self> {
        Arc::new(Self { outbox: Outbox::default(), pushes: pushes.map(Arc::new) })
    }

    pub fn pushes(&self) -> Option<&Arc<Pushes>> {
        self.pushes.as_ref()
    }

    pub fn trainer(&self) -> Result<&Arc<Pushes>> {
        let reader =
            "only a trainer can push, edit and take steps; set `trainer = true` in its group";
        Ok(self.pushes().ok_or_else(|| Refusal::Invalid(reader.into()))?)
    }

    /// Whether the courier has anything to do, or to wait for.
    pub fn is_busy(&self) -> bool {
        self.outbox.is_busy()
    }

    /// Whether enough has gathered in the outbox that nothing is gained by waiting for more.
    pub fn has_full_frame(&self) -> bool {
        self.outbox.bytes() >= packing::FRAME_BYTES
    }

    /// Fails all that is in the outbox and all later calls, and ends the courier.
    pub fn close(&self) {
        self.outbox.close();
    }

    pub fn is_closed(&self) -> bool {
        self.outbox.is_closed()
    }

    /// Leaves an errand, and waits for its answer. Dropping the future cancels the errand.
    async fn errand<T>(&self, errand: impl FnOnce(outbox::Answer<T>) -> Errand) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        self.outbox.add_errand(errand(answer));
        answered.await.unwrap_or(Err(Error::Closed))
    }

    /// Asks the roster. A time-out's message names what was `awaited`.
    pub async fn ask(&self, awaited: String, request: Request) -> Result<Reply> {
        self.errand(|answer| Errand::Ask(awaited, request, answer)).await
    }

    /// Declares the parameter on its shards. Returns the number of its stored rows or slices.
    pub async fn declare(&self, parameter: &Arc<Parameter>) -> Result<u64> {
        self.errand(|answer| Errand::Declare(parameter.clone(), answer)).await
    }

    /// Stores those of the rows or slices that the servers lack.
    pub async fn initialize(&self, parameter: &Arc<Parameter>, parts: Parts) -> Result<()> {
        self.errand(|answer| Errand::Initialize(parameter.clone(), parts, answer)).await
    }

    /// Has the owner of each of `shards` answer the query that `about` makes for its share of them.
    pub async fn query(
        &self,
        shards: Vec<ShardId>,
        about: impl Fn(&[ShardId]) -> Query + Send + 'static,
    ) -> Result<Vec<Answer>> {
        self.errand(|answer| Errand::Query(shards, Box::new(about), answer)).await
    }

    /// Registers a read in flight. Keep the returned guard until the servers have answered.
    pub async fn begin_read(&self, parameter: &Parameter) -> Option<ReadGuard> {
        Some(self.pushes()?.begin_read(parameter.id()).await)
    }

    /// Starts a pull, once it would see this trainer's own pushes.
    pub async fn pull(
        &self,
        parameter: &Arc<Parameter>,
        keys: &Arc<Keys>,
        precision: Precision,
    ) -> Pull {
        let (pull, in_flight) =
            Pull::new(parameter, keys, precision, self.begin_read(parameter).await, None);
        self.outbox.add_pull(in_flight);
        pull
    }

    /// Starts a table's pull anew. If a sync trainer made `old` in the step before, only the rows
    /// that have changed since are sent.
    pub async fn refresh(&self, old: &Pull) -> Pull {
        let (pull, in_flight) = old.again(self.begin_read(old.parameter()).await);
        self.outbox.add_pull(in_flight);
        pull
    }

    /// Starts a push, once the limits on those in flight allow it. Until then, `push` stays whole.
    pub async fn push(&self, push: &mut Push) -> Result<()> {
        let pushes = self.trainer()?;
        if !push.parts.keys.spans.is_empty() {
            self.outbox.add_push(pushes.begin(push, None).await?);
        }
        Ok(())
    }

    /// Starts a push that counts only if it is [confirmed](Pushes::confirm) by its `mark`. Unless
    /// that is possible at once, it does nothing.
    pub fn offer(&self, mut push: Push, mark: u64) {
        let pushes = self.pushes().filter(|_| !push.parts.keys.spans.is_empty());
        let begun = pushes.and_then(|it| it.begin(&mut push, Some(mark)).now_or_never());
        begun.into_iter().flatten().for_each(|push| self.outbox.add_push(push));
    }

    /// Ends a trainer's step, and waits for the next. If the future is dropped after the step's
    /// end has left, the next call goes on waiting for the same step.
    pub async fn step(&self) -> Result<()> {
        self.trainer()?.end_step(&self.outbox).await
    }

    /// Finishes a piece, asks for one, or does both.
    pub async fn take(&self, pieces: &Pieces, hand: Hand) -> Result<Taking> {
        let pushes = self.trainer()?;
        let (ending, turn, has_pushed) = pushes.begin_take().await?;
        let take = Take { trainer: pushes.trainer, turn, pieces: pieces.clone(), hand, has_pushed };
        let (answer, answered) = oneshot::channel();
        self.outbox.add_errand(Errand::End(ending, Request::Take(take), answer));
        Ok(Taking(answered))
    }

    /// Applies the edits from the sequence number `first` on, and drops a parameter. The request
    /// outlives an interrupted wait, and the trainer's next call waits for it.
    pub async fn amend(&self, first: u64, dropped: Option<Parameter>) -> Result<()> {
        let pushes = self.trainer()?;
        let ((ending, share), outcome) = match pushes.begin_amendment(first, dropped).await {
            // An empty amendment makes the servers free the edits that they did stage.
            Err(full @ Error::Refused(Refusal::Full(_))) => {
                (pushes.begin_amendment(pushes.next_sequence(), None).await?, Err(full))
            }
            begun => (begun?, Ok(())),
        };
        let amend = Request::Amend(share.into());
        self.errand(|answer| Errand::End(ending, amend, answer)).await.and(outcome)
    }
}
