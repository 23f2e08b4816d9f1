//! A container's `oom_score_adj` on the host.
//!
//! Guest processes are kept 1000 above cloison's own, which counts as all of memory. So the OOM killer picks a guest
//! process before the Sentry.

use anyhow::{Context, Result};

/// -1000 would exempt a process altogether.
const LOWEST: i32 = -999;

#[derive(Clone, Copy)]
pub struct OomScore {
    /// `process.oomScoreAdj`
    pub adjustment: i32,
    /// The kubelet chose it, to rank the pods of a node.
    pub is_rank: bool,
}

impl OomScore {
    /// The score of cloison's own processes, and that of guest processes if it is not 1000 more.
    fn split(self) -> (i32, Option<i32>) {
        match self.adjustment {
            score @ 1.. if self.is_rank => ((score - 1000).max(LOWEST), Some(score)),
            score => (score.min(0), None),
        }
    }

    /// Sets this process's score, and returns the guest's if that does not follow from it.
    pub fn apply(self) -> Result<Option<i32>> {
        let (own, guest) = self.split();
        let set = |score: i32| std::fs::write("/proc/self/oom_score_adj", score.to_string());
        match set(own) {
            Err(error) if self.adjustment < 0 => return Err(error).context("cannot set oomScoreAdj"),
            // Lowering a score can need `CAP_SYS_RESOURCE`. Without that, the guest's is only less far above ours.
            Err(_) => _ = set(0),
            Ok(()) => {}
        }
        Ok(guest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guests_keep_the_kubelets_order_and_stay_above_the_sentry() {
        let split = |adjustment, is_rank| OomScore { adjustment, is_rank }.split();
        let ranked = [-997, 3, 900, 1000].map(|score| split(score, true));
        assert_eq!(ranked, [(-997, None), (-997, Some(3)), (-100, Some(900)), (0, Some(1000))]);
        assert_eq!(
            [split(1, true), split(0, true), split(500, false)],
            [(-999, Some(1)), (0, None), (0, None)]
        );
    }
}
