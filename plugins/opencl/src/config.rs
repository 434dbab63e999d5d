//! The backend's settings.

/// The settings, as the manifest's schema describes them.
#[derive(serde::Deserialize)]
pub(crate) struct Config {
    pub(crate) devices: Option<Vec<u32>>,
    pub(crate) use_cpus: bool,
    pub(crate) work_group_size: Option<usize>,
    pub(crate) build_options: String,
}
