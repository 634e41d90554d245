//! Decodes calls for a [`MasterService`], and encodes its answers.

use std::rc::Rc;

use sateen_model::Refusal;

use super::Call;
use crate::codec::{pack, read_json, unpack};
use crate::outcome::{answer, data, text};
use crate::sateen_capnp::master;
use crate::transport::{Load, Served};
use crate::{Listener, MasterService, Right};

/// Serves until the future is dropped, with a service from `connect` for each connection.
pub async fn serve_master<S: MasterService>(
    listener: Listener,
    connect: impl Fn(Right) -> S + 'static,
) {
    let served = move |load: Rc<Load>| Served { service: Rc::new(connect(load.right)), load };
    listener
        .serve(move |load| capnp_rpc::new_client::<master::Client, _>(served(load)).client)
        .await;
}

impl<S: MasterService> master::Server for Served<S> {
    async fn ask(
        self: Rc<Self>,
        params: master::AskParams,
        results: master::AskResults,
    ) -> capnp::Result<()> {
        let (call, master) = (unpack(params.get()?.get_call()?)?, &self.service);
        // Heartbeats bypass the connection's limits, so that a busy caller is not taken for dead.
        let is_urgent = matches!(call, Call::Beat(_));
        let carry_out = async {
            Ok(match call {
                Call::Join(who) => pack(&master.join(who.as_ref().map(|it| (&*it.0, it.1))).await?),
                Call::Attach(id, applicant) => pack(&master.attach(id, applicant).await?),
                Call::ShardMap(caller, after) => pack(&master.shard_map(caller, after).await?),
                Call::Report(metrics, durably) => pack(&master.report(metrics, durably).await?),
                Call::Beat(caller) => pack(&master.beat(caller)?),
                Call::Read(caller, reading) => pack(&master.read(caller, reading)?),
                Call::Status => pack(&master.status().await?),
                Call::Tell(caller, notice) => pack(&master.tell(caller, notice).await?),
                Call::KeepInstances(caller, why) => {
                    pack(&master.keep_instances(caller, why).await?)
                }
                Call::Save(caller, to, id) => {
                    pack(&master.save(caller, to.map(Into::into), id).await?)
                }
                Call::Listen(caller, seen) => pack(&master.listen(caller, seen).await?),
            })
        };
        let outcome = if is_urgent { carry_out.await } else { self.load.admit(carry_out).await };
        answer(results, outcome, |to, packed| data(to, packed?))
    }

    async fn store(
        self: Rc<Self>,
        _: master::StoreParams,
        results: master::StoreResults,
    ) -> capnp::Result<()> {
        answer(results, self.service.store(), |to, store| {
            to.init_done().set_store(capnp_rpc::new_client(self.beside(store)));
            Ok(())
        })
    }

    async fn command(
        self: Rc<Self>,
        params: master::CommandParams,
        results: master::CommandResults,
    ) -> capnp::Result<()> {
        if self.load.right != Right::Commander {
            let refusal = Refusal::Fenced("a command needs the master's token".into());
            return answer(results, Err(refusal), text);
        }
        let params = params.get()?;
        let call = self.service.command(params.get_request(), read_json(params.get_json()?)?);
        answer(results, self.load.admit(call).await, text)
    }
}
