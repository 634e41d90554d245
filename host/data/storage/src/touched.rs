//! Which keys of a shard the last step may have changed, so that a trainer which has read rows
//! before that step needs only those again.

use std::sync::Arc;

use sateen_model::ParameterId;

/// With so many bits for each changed key, about one in sixteen of the others is taken for changed.
const BITS_A_KEY: usize = 16;
/// The least and the most bits. A filter that is too small only names more keys.
const BITS: (usize, usize) = (512, 1 << 20);

/// A filter that has every key which one step has changed, and a few others.
#[derive(Clone)]
pub struct Touched {
    words: Vec<u64>,
    shift: u32,
}

impl Touched {
    fn with_room(keys: usize) -> Self {
        let bits = (keys * BITS_A_KEY).clamp(BITS.0, BITS.1).next_power_of_two();
        Self { words: vec![0; bits / 64], shift: 64 - bits.ilog2() }
    }

    #[inline]
    fn place(&self, parameter: ParameterId, key: u64) -> (usize, u64) {
        let bit = (key ^ parameter.0).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift;
        (bit as usize / 64, 1 << (bit % 64))
    }

    #[inline]
    pub fn has(&self, parameter: ParameterId, key: u64) -> bool {
        let (word, bit) = self.place(parameter, key);
        self.words[word] & bit != 0
    }
}

/// A shard's filter. It is not replicated: a copy that has none sends all rows again.
#[derive(Default)]
pub(crate) struct Tracker {
    /// Whether any trainer has asked. Until then, steps make no filter.
    is_wanted: bool,
    /// Whether rows have changed in the open step otherwise than by its close.
    is_disturbed: bool,
    last: Option<Arc<Touched>>,
}

impl Tracker {
    /// Call it as a step begins to close, with the number of its staged keys.
    pub(crate) fn begin(&mut self, keys: impl FnOnce() -> usize) {
        let is_known = !std::mem::take(&mut self.is_disturbed) && self.is_wanted;
        self.last = is_known.then(|| Touched::with_room(keys()).into());
    }

    pub(crate) fn note<'a>(&mut self, runs: impl IntoIterator<Item = (ParameterId, &'a [u64])>) {
        let Some(touched) = self.last.as_mut().map(Arc::make_mut) else { return };
        for (parameter, keys) in runs {
            for &key in keys {
                let (word, bit) = touched.place(parameter, key);
                touched.words[word] |= bit;
            }
        }
    }

    /// Call it when rows change outside the close of a step.
    pub(crate) fn disturb(&mut self) {
        (self.is_disturbed, self.last) = (true, None);
    }

    /// All that has changed since the last step began, if that is known.
    pub(crate) fn last(&mut self) -> Option<Arc<Touched>> {
        self.is_wanted = true;
        self.last.clone()
    }
}
