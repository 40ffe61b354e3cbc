import numpy as np
import pytest

from tests.support.networks import estimate_gradient


@pytest.mark.parametrize("probabilities", [False, True])
def test_art_attacks_our_network(hardened, test_frame, probabilities):
    from art.attacks.evasion import ProjectedGradientDescentNumpy

    from rnn_adv.art import ArtClassifier

    classifier, x = ArtClassifier(hardened, probabilities=probabilities), hardened.encode(test_frame)
    before = classifier.predict(x).argmax(1)
    assert np.array_equal(before, hardened.scorer.predict_codes(hardened.read(test_frame)))
    inside, direction = np.full((1, x.shape[1]), 0.02, np.float32), np.random.default_rng(0).normal(size=x.shape[1])
    expected = estimate_gradient(lambda t: classifier.predict(inside + t * direction)[0].astype(float), [0.0], 1e-4)[0]
    np.testing.assert_allclose(
        classifier.class_gradient(inside)[0] @ direction, expected, rtol=0.1, atol=0.05 * np.abs(expected).max()
    )
    crafted = ProjectedGradientDescentNumpy(
        classifier, eps=0.3, eps_step=0.02, max_iter=20, batch_size=400, verbose=False
    ).generate(x)
    assert np.mean(classifier.predict(crafted).argmax(1) != before) > 0.5
