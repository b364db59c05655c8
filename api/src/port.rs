//! How a client authenticates to the admin server of an agent or the controller.

/// The audience that a client's ServiceAccount token must be bound to.
pub const AUDIENCE: &str = "mooring";
/// Carries the bare token, since the API server's pod proxy removes `Authorization`.
pub const TOKEN_HEADER: &str = "mooring-token";
/// The ServiceAccount, in the agents' namespace, whose tokens let an admin read metrics, maps, flows and traces.
pub const INSPECTOR: &str = "mooring-inspector";
