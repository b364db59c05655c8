//! Why a request gets no data, in words for the page to show.

use http::StatusCode;

use crate::cluster::is_forbidden;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("this page answers only as 127.0.0.1:{0} or localhost:{0}; a tunnel must keep that port")]
    ForeignHost(u16),
    #[error("this page answers no other site")]
    ForeignOrigin,
    #[error("this page needs the token of the present run; open the link that `kubectl mooring ui` printed")]
    NoToken,
    #[error("this page is read-only, and takes only GET")]
    NotGet,
    #[error("{0}")]
    BadQuery(String),
    #[error("{0}")]
    NotFound(String),
    /// The API server denies it to the user.
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Failed(String),
}

impl Refusal {
    pub(super) fn not_found(why: impl ToString) -> Self {
        Self::NotFound(why.to_string())
    }

    pub(super) fn status(&self) -> StatusCode {
        match self {
            Self::ForeignHost(_) | Self::ForeignOrigin | Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::NoToken => StatusCode::UNAUTHORIZED,
            Self::NotGet => StatusCode::METHOD_NOT_ALLOWED,
            Self::BadQuery(_) => StatusCode::BAD_REQUEST,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Failed(_) => StatusCode::BAD_GATEWAY,
        }
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        let message = format!("{error:#}");
        if is_forbidden(&error) { Self::Forbidden(message) } else { Self::Failed(message) }
    }
}
