//! Packs the parts of pulls and pushes into frames for their shards' owners.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sateen_model::{Parameter, Precision, Purpose, ServerId, ShardMap};

use crate::{Frame, Intent, Keys, MAX_PARTS};

/// A frame is full at about this size, so that the client, the network and the server all work at
/// once on a large step.
pub(super) const FRAME_BYTES: usize = 256 << 10;

/// One pull or push, as it is sent.
#[derive(Clone)]
pub(super) struct Transfer<'a> {
    pub(super) parameter: &'a Parameter,
    pub(super) precision: Precision,
    pub(super) intent: Intent,
    pub(super) keys: &'a Keys,
    pub(super) values: &'a [f32],
    /// Set once nobody wants the rest of a pull.
    pub(super) is_cancelled: Option<&'a AtomicBool>,
}

/// The bytes that a pull or a push of these keys moves.
pub(super) fn bytes_of(keys: &Keys) -> usize {
    size_of_val(&keys.all[..]) + keys.values() * size_of::<f32>()
}

/// What goes into one frame.
pub(super) struct Load {
    pub(super) owner: ServerId,
    /// For each section, the place of its transfer and those of its parts.
    pub(super) sections: Vec<(usize, Vec<usize>)>,
    pub(super) bytes: usize,
    parts: usize,
}

impl Load {
    pub(super) fn frame<'a>(&self, transfers: &[Transfer<'a>]) -> Frame<'a> {
        let mut frame = Frame::default();
        for (place, places) in &self.sections {
            let Transfer { parameter, precision, ref intent, keys, values, .. } = transfers[*place];
            let parts = places.iter().map(|&place| keys.part(place, values));
            frame.add((parameter.reference(), precision), intent.clone(), parts);
        }
        frame
    }
}

/// The places of all parts of each transfer.
pub(super) fn all_parts(transfers: &[Transfer<'_>]) -> Vec<Vec<usize>> {
    transfers.iter().map(|transfer| (0..transfer.keys.spans.len()).collect()).collect()
}

/// Packs the `pending` parts of each transfer, in their order. A push is cut just as its
/// reservation is, as long as each is packed alone.
pub(super) fn pack(
    map: &ShardMap,
    transfers: &[Transfer<'_>],
    pending: &[Vec<usize>],
) -> Vec<Load> {
    let mut loads = Vec::<Load>::new();
    // The place of each server's latest load.
    let mut open = BTreeMap::<ServerId, usize>::new();
    for (transfer, (Transfer { keys, intent, is_cancelled, .. }, places)) in
        transfers.iter().zip(pending).enumerate()
    {
        if is_cancelled.is_some_and(|it| it.load(Relaxed)) {
            continue;
        }
        for (&place, left) in places.iter().zip((1..=places.len()).rev()) {
            let span = &keys.spans[place];
            let owner = map.owner(span.shard);
            let last = open.get(&owner).map(|&at| (at, &loads[at]));
            let at = match last {
                Some((at, load)) if load.bytes < FRAME_BYTES && load.parts < MAX_PARTS => at,
                _ => {
                    open.insert(owner, loads.len());
                    loads.push(Load { owner, sections: Vec::new(), bytes: 0, parts: 0 });
                    loads.len() - 1
                }
            };
            let load = &mut loads[at];
            match load.sections.last_mut() {
                Some((own, places)) if *own == transfer => places.push(place),
                _ => {
                    let mut places = Vec::with_capacity(left.min(64));
                    places.push(place);
                    load.sections.push((transfer, places));
                    load.bytes += tuning_bytes(intent);
                }
            }
            load.bytes += span.keys.len() * size_of::<u64>() + span.values.len() * size_of::<f32>();
            load.parts += 1;
        }
    }
    loads
}

fn tuning_bytes(intent: &Intent) -> usize {
    let (Intent::Push(_, Purpose::Gradient(tuning))
    | Intent::Reserve(_, Purpose::Gradient(tuning))) = intent
    else {
        return 0;
    };
    tuning.bytes()
}
