from sklearn.utils.estimator_checks import parametrize_with_checks

from rnn_adv import RandomNeuralNetworkClassifier


@parametrize_with_checks([RandomNeuralNetworkClassifier((16, 8), max_iter=6)])
def test_scikit_learns_estimator_checks(estimator, check):
    check(estimator)
