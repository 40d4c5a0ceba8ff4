"""Networks on covariance matrices and on the Poincare ball, beside spd-learn, HypLL and geoopt."""
