//! How each device fares against a program's criteria.

use super::Offered;
use super::criteria::Criteria;
use crate::compute::Accelerator;

/// How one device fared in a selection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verdict {
    /// The device.
    pub accelerator: Accelerator,
    /// Whether it met every requirement.
    pub qualified: bool,
    /// Why it was not chosen; none for the one that was.
    pub why_not: Option<String>,
}

/// The device among `rivals` that is the same hardware, through a backend that knows it better.
pub(super) fn better_way<'a>(device: &Offered, rivals: &[&'a Offered]) -> Option<&'a Accelerator> {
    let own = device.accelerator.facts();
    let place = own.pci_address.as_ref()?;
    let better = rivals.iter().filter(|rival| rival.priority > device.priority);
    better.map(|rival| &rival.accelerator).find(|rival| {
        let facts = rival.facts();
        rival.plugin() != device.accelerator.plugin()
            && facts.pci_address.as_ref().is_some_and(|other| other.eq_ignore_ascii_case(place))
    })
}

/// Takes ranked devices. Returns the winner first, then the others that qualified, then the rest.
pub(super) fn judge(devices: &[Offered], criteria: &Criteria) -> Vec<Verdict> {
    let (mut qualified, mut others) = (Vec::new(), Vec::new());
    for device in devices {
        let (accelerator, objection) = (device.accelerator.clone(), device.objection.clone());
        let mut reasons = objection
            .map_or_else(|| criteria.shortfalls(&accelerator), |objection| vec![objection]);
        let score = criteria
            .scorer
            .as_ref()
            .filter(|_| reasons.is_empty())
            .map_or(0.0, |scorer| scorer(&accelerator));
        reasons.extend(score.is_nan().then(|| "the scorer ruled it out".to_owned()));
        if reasons.is_empty() {
            let is_shared = criteria.prefer_dedicated && !accelerator.facts().dedicated;
            qualified.push((score, is_shared, device));
        } else {
            others.push(Verdict {
                accelerator,
                qualified: false,
                why_not: Some(reasons.join(", and ")),
            });
        }
    }
    let rivals: Vec<_> = qualified.iter().map(|&(.., device)| device).collect();
    let mut doubles = Vec::new();
    qualified.retain(|(.., device)| {
        let Some(better) = better_way(device, &rivals) else { return true };
        let lost = format!("it is the same hardware as {}, which has priority", better.id());
        doubles.push(Verdict {
            accelerator: device.accelerator.clone(),
            qualified: true,
            why_not: Some(lost),
        });
        false
    });
    qualified.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    let winner = qualified
        .first()
        .map(|(score, is_shared, device)| (*score, *is_shared, device.accelerator.id()));
    let ranked = qualified.into_iter().enumerate().map(|(place, (score, is_shared, device))| {
        let lost =
            winner.as_ref().filter(|_| place > 0).map(|(best, best_is_shared, id)| match () {
                () if score < *best => format!("it scored {score}, and {id} scored {best}"),
                () if is_shared != *best_is_shared => format!("{id} has dedicated memory"),
                () => format!("{id} ranks higher"),
            });
        Verdict { accelerator: device.accelerator.clone(), qualified: true, why_not: lost }
    });
    ranked.chain(doubles).chain(others).collect()
}
